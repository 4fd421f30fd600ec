"""TransferQueue's client and task queues, as a layer above the store."""
