"""What an agent can do beyond the calls of release 0.1.0. A paused sandbox keeps its agent through an upgrade."""

from enum import Enum


class Ability(Enum):
    """The agent lists these by their names in lower case. A value finishes the sentence "it cannot ..."."""

    PARTIAL_INPUT = "say how much input a command has taken"
    LINKS = "keep symbolic links among artifacts"
    STAND_IN_RANGE = "use another range of stand-in addresses"
    PORTS = "open a connection to a port"
    HOME_FILES = "write a mirror's configuration into home folders, which Gradle needs"
    COPY = "copy files for a build"
    CODE = "run code in a context"
    METRICS = "report its use of processors, memory and disk"
