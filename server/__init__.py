"""The central service: stores the reports of sites and forwards them."""
