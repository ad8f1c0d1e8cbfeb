from kvlab.cli.main import evaluate

if __name__ == "__main__":
    evaluate()
