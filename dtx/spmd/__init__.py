"""The program that all devices run together: local steps and collectives, whatever the number of devices."""
