"""What every layer speaks in: addresses, errors, JSON, schemas, statuses and conversations."""
