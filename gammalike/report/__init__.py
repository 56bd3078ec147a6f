"""What is made for other readers: the HTML report, regions and tables for other tools, and JSON."""
