from mammo_ray.cli import main

main()
