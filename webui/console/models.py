"""The console's one model, a user's authenticator."""

from django_otp.plugins.otp_totp.models import TOTPDevice

from webui.console import sealed_keys


class Authenticator(TOTPDevice):
    """A TOTP device whose `key` column is sealed."""

    class Meta:
        proxy = True

    @property
    def bin_key(self) -> bytes:
        return sealed_keys.unseal(self.key, self.user_id)
