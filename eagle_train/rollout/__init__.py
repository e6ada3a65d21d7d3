"""Put a head into running servers."""
