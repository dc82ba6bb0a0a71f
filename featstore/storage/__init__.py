"""Where rows live when they are in no cache: shards, file formats and the disk reader."""
