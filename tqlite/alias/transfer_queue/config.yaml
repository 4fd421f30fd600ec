{
  "controller": {"sampler": "SequentialSampler", "polling_mode": false, "zmq_info": null},
  "metrics": {"enabled": false, "port": 0},
  "backend": {
    "storage_backend": "SimpleStorage",
    "SimpleStorage": {
      "total_storage_size": null,
      "num_data_storage_units": 2,
      "required_node_resource": null,
      "zmq_info": null,
      "ssd_offload": {"enabled": false, "path": null}
    }
  }
}
