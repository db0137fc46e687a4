"""What the roles share in order to read and write the store: mirror, transactions and leases."""
