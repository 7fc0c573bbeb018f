"""The parts of the command line: its own commands, its checks of arguments, and what it records and prints."""
