"""From one program for each rank to one program for all: matching their collectives, and linking them."""
