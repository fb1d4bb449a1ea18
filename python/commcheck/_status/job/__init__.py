"""A job as a whole: each rank's record, their files, and the report that is made from them."""
