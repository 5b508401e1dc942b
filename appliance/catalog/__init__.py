"""The site's images, and the jobs that make them."""
