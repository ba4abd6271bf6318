from fastdenoise.cli import app

app(prog_name="fastdenoise")
