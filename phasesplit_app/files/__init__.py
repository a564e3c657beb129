"""File input and output that the commands share.

The readers accept files as spreadsheets and other tools save them, and report a problem as a
FileError that names the file and the line. Nothing here knows about requests or models.
"""
