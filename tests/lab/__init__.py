"""Several machines on one: Linux and Windows hosts on a private network. See README.md."""

from tests.lab.host import Host
from tests.lab.network import Network
from tests.lab.process import Process
from tests.lab.tools import CHECKOUT, need, program
from tests.lab.windows import WindowsHost

__all__ = ["CHECKOUT", "Host", "Network", "Process", "WindowsHost", "need", "program"]
