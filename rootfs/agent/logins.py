"""Carries the sandbox's variables past the programs that reset them: login shells, sudo, su, cron and sshd."""

import os
import re
import shlex

from .additions import Additions

# /etc/profile overwrites PATH, so a command whose PATH was chosen carries a copy of it under this name.
PATH_COPY = "FUMEHOOD_PATH"

_PROFILE = "/etc/profile.d/00-fumehood.sh"  # The first, so that the image's own scripts can still add to PATH.
_SUDOERS = "/etc/sudoers.d/fumehood"
_PAM = "/etc/environment"
_OF_THE_ACCOUNT = {"HOME", "USER", "LOGNAME", "SHELL", "PWD", "MAIL"}
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
# Neither pam_env's file nor a sudoers string has a way to quote every value.
_PLAIN = re.compile(r"""[^\x00-\x1f"'#\\]{0,900}""")
_SYSTEM_FOLDERS = ["/usr/local/sbin", "/usr/local/bin", "/usr/sbin", "/usr/bin", "/sbin", "/bin"]


def write(additions: Additions, variables: dict[str, str]) -> None:
    shared = {name: value for name, value in variables.items() if _NAME.fullmatch(name) and name not in _OF_THE_ACCOUNT}
    lines = [f'{name}="{value}"\n' for name, value in shared.items() if _PLAIN.fullmatch(value)]
    additions.append(_PAM, "".join(["\n", *lines]).encode())
    additions.write(_PROFILE, _profile(shared).encode())
    additions.write(_SUDOERS, _sudoers(shared).encode())
    os.chmod(_SUDOERS, 0o440)


def _profile(variables: dict[str, str]) -> str:
    """A variable that is set already is left alone, since the command may have been given its own value."""
    defaults = {PATH_COPY if name == "PATH" else name: value for name, value in variables.items()}
    lines = [f'[ -n "${{{name}+set}}" ] || export {name}={shlex.quote(value)}\n' for name, value in defaults.items()]
    return "".join(lines) + f'[ -z "${{{PATH_COPY}-}}" ] || export PATH="${PATH_COPY}"\n'


def _sudoers(variables: dict[str, str]) -> str:
    # The loader takes variables such as LD_LIBRARY_PATH from a setuid program, and only `env_file` brings them back.
    lines = [f"env_file={_PAM}", *(f'env_keep += "{name}"' for name in variables if name != "PATH")]
    if path := variables.get("PATH"):
        # dpkg refuses to run without the system's folders, which a chosen PATH often lacks.
        whole = ":".join(dict.fromkeys([*path.split(":"), *_SYSTEM_FOLDERS]))
        lines.append(f'secure_path="{whole}"' if _PLAIN.fullmatch(whole) else "!secure_path")
    return "".join(f"Defaults {line}\n" for line in lines)
