"""Looking at samples without torch: scans, their order, and statistics."""
