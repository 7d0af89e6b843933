"""From a Plan to one graph for each device."""
