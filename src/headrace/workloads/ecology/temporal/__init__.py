"""What the workloads along time share: series of pixels, dates, periods, months and their units."""
