"""SAGA, SVRG, Katyusha, SGD and full gradients."""
