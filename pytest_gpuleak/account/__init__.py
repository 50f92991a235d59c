"""What holds this process's memory now, on the host and on each device, in parts that add up."""
