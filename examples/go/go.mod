module graphwright-client

go 1.19
