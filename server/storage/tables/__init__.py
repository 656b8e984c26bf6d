"""The SQL of each subject. The caller opens the transaction, and passes its database."""
