"""Loading, adapting, sharding and saving weights."""
