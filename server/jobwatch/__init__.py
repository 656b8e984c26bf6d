"""The samples of watched jobs, as the server keeps them."""
