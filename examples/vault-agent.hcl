# Keeps the secret llm-key equal to the field `value` of secret/llm-key in Vault. docs/credentials.md explains it.
# Add your own `vault` and `auto_auth` blocks, and start the agent with FUMEHOOD_URL and FUMEHOOD_TOKEN set.

template_config {
  static_secret_render_interval = "1m"
}

template {
  contents             = "{{ with secret \"secret/data/llm-key\" }}{{ .Data.data.value }}{{ end }}"
  destination          = "/run/vault-agent/llm-key"
  perms                = "0600"
  backup               = false
  error_on_missing_key = true

  # The command runs only when the file changes. Removing the file after a failure makes the next render try again.
  exec {
    command = ["sh", "-c", "fumehood secret set llm-key < $0 || { rm $0; exit 1; }", "/run/vault-agent/llm-key"]
    timeout = "60s"
  }
}
