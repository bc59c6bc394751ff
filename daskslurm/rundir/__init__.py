"""Store the records that nodes and login shells share through the file system."""
