"""Chat with a language model. This is the command `popxl-chat`, whose code is in `popxl_models`."""

from popxl_models.chat import main

if __name__ == "__main__":
    main()
