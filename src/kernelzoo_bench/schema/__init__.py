"""The records that the other layers exchange and store, and the table of metrics."""
