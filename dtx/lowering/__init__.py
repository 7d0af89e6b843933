"""From a Plan to one graph for each device, and to the folder that holds them."""
