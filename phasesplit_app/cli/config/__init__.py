"""Lets a YAML file or environment variables set any flag of any command.

The flags are read from the commands, so a new flag needs nothing here. Values stay text until
typer converts and checks them, exactly as it does those on the command line.
"""
