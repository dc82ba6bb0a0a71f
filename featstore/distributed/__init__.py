"""One table across ranks: partitions, reader groups, shared memory and the exchange of rows."""
