"""Every way of showing or storing results. All of them read the one result model."""
