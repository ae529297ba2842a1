"""The core with the database backend's link, rules and SQL, on simulated servers and networks."""
