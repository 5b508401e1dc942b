# Finishes the image `code-interpreter`, after base.sh. mmdebstrap runs this with the new root as $1.

# No program uses these. numpy's tests stay, since numpy.testing imports from them.
(cd "$1/usr/lib/python3/dist-packages" && find matplotlib pandas scipy sklearn sympy -name tests -prune -exec rm -r {} +)
rm -rf "$1/usr/share/unicode"

# The guest's agent starts a kernel before the snapshot in an image that has this file, and imports these modules.
mkdir "$1/etc/code-interpreter"
printf '%s\n' numpy.random pandas matplotlib.pyplot matplotlib.backends.backend_agg > "$1/etc/code-interpreter/preload"

# Python looks for the user's packages only in a folder that exists when it starts, which is before any `pip install`.
# The imports fail the build if a library is broken, and leave matplotlib's list of fonts in its cache.
chroot --userspec=1000:1000 "$1" env -i HOME=/home/user PATH=/usr/bin python3 -c '
import os, site
os.makedirs(site.getusersitepackages())
import ipykernel.ipkernel, matplotlib.pyplot, openpyxl, pandas, scipy.stats, seaborn, sklearn.ensemble
'
