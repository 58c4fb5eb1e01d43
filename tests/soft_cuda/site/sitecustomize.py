from soft_cuda import startup

startup.install()
