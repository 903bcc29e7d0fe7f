"""Fast, accurate normalization operators. Import the front end for your framework."""

from normkit._threads import get_num_threads, set_num_threads

__all__ = ["get_num_threads", "set_num_threads"]
__version__ = "0.1.0"
