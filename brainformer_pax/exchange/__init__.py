"""Models in and out of run folders: importing, upcycling and exporting."""
