"""TransferQueue's module-level functions, client and task queues, as a layer above the store."""
