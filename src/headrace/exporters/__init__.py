"""Writing results in the formats that a GIS or a spreadsheet opens."""
