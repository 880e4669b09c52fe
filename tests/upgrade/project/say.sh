echo "task $1 gives $2"
