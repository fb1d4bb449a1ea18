"""`--data`: what the guard reads of a call's values, and what it concludes from them."""
