# Hydra's own messages are progress, so they go to standard error.
version: 1
disable_existing_loggers: false
handlers:
  stderr:
    class: logging.StreamHandler
root:
  level: WARNING
  handlers: [stderr]
loggers:
  hydra:
    level: INFO
