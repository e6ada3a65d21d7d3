from eagle_train.cli import main

main()
