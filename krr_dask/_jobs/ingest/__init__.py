"""From a job's input files to blocks of training and test rows."""
