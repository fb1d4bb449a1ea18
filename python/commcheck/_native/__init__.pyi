from . import calls as calls
from . import crc32c as crc32c
from . import guard as guard
from . import host as host
from . import links as links
from . import reduce as reduce
from . import sums as sums
