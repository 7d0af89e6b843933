"""`dtx inspect` and `dtx explain`, where they need the model or the plan and not only a report."""
