from kvlab.cli.main import intervene

if __name__ == "__main__":
    intervene()
