__version__ = "0.1.0"
VERSION = f"commcheck {__version__}"
