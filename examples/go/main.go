// Rewrites one file, or a SavedModel's folder, on a Graphwright server.
package main

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"log"
	"math"
	"os"
	"path/filepath"
	"strings"

	"google.golang.org/genproto/googleapis/rpc/errdetails"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"graphwright-client/pb"
)

func main() {
	log.SetFlags(0)
	server := flag.String("server", "127.0.0.1:50051", "the server's address")
	useTLS := flag.Bool("tls", false, "use TLS, with the system's roots or those in SSL_CERT_FILE")
	tokenFile := flag.String("token-file", "", "a file with a bearer token, which needs -tls")
	options := &pb.RewriteOptions{}
	flag.Func("pipeline", "passes and presets, in place of the default", func(value string) error {
		options.Pipeline = &value // Unset means the default preset, while "" runs no pass.
		return nil
	})
	output := flag.String("output", "", "the file or folder to write, which must not exist")
	flag.Parse()
	if flag.NArg() != 1 || *output == "" {
		log.Fatal("usage: graphwright-client [-server ADDRESS] [-tls [-token-file FILE]] [-pipeline PASSES] -output PATH MODEL")
	}
	// Files left from another model would spoil a SavedModel.
	if _, err := os.Lstat(*output); err == nil {
		log.Fatalf("%s already exists", *output)
	}
	input := flag.Arg(0)
	info, err := os.Stat(input)
	check(err)
	model := &pb.Model{}
	if info.IsDir() {
		check(fs.WalkDir(os.DirFS(input), ".", func(name string, entry fs.DirEntry, err error) error {
			if err == nil && !entry.IsDir() {
				model.Files = append(model.Files, read(name, filepath.Join(input, name)))
			}
			return err
		}))
	} else {
		model.Files = append(model.Files, read(info.Name(), input))
	}

	// Dial and WithInsecure work in every grpc-go 1.x, while NewClient needs 1.63.
	dialing := []grpc.DialOption{grpc.WithInsecure()}
	if *useTLS {
		dialing[0] = grpc.WithTransportCredentials(credentials.NewTLS(nil))
	}
	if *tokenFile != "" {
		token, err := os.ReadFile(*tokenFile)
		check(err)
		dialing = append(dialing, grpc.WithPerRPCCredentials(bearer(strings.TrimSpace(string(token)))))
	}
	conn, err := grpc.Dial(*server, dialing...)
	check(err)
	defer conn.Close()
	request := &pb.RewriteRequest{Model: model, Options: options}
	// Most models are larger than the 4 MiB that gRPC receives by default.
	limit := grpc.MaxCallRecvMsgSize(math.MaxInt32)
	var trailer metadata.MD
	client := pb.NewRewriterClient(conn)
	response, err := client.Rewrite(context.Background(), request, limit, grpc.Trailer(&trailer))
	check(err)
	if len(trailer.Get("graphwright-release")) == 0 {
		log.Fatal("RELEASE_MISMATCH: the server skips options that it lacks, so upgrade it")
	}

	verification, diff := response.GetReport().GetVerification(), response.GetReport().GetDiff()
	fmt.Printf("%s: %s\n", verification.GetVerdict(), verification.GetReason())
	fmt.Printf("nodes: %d -> %d\n", diff.GetBefore().GetNodes(), diff.GetAfter().GetNodes())
	files := response.GetModel().GetFiles()
	for _, file := range files {
		path := *output
		if info.IsDir() || len(files) > 1 {
			// The server picks these names, so none may lead out of the folder, on Windows either.
			if !fs.ValidPath(file.Name) || strings.ContainsAny(file.Name, `\:`) {
				log.Fatalf("refusing to write %q, which is not local to %s", file.Name, *output)
			}
			path = filepath.Join(path, file.Name)
		}
		check(os.MkdirAll(filepath.Dir(path), 0o777))
		check(os.WriteFile(path, file.Content, 0o666))
	}
}

// bearer is a token that gRPC refuses to send without TLS.
type bearer string

func (token bearer) GetRequestMetadata(context.Context, ...string) (map[string]string, error) {
	return map[string]string{"authorization": "Bearer " + string(token)}, nil
}

func (bearer) RequireTransportSecurity() bool { return true }

func read(name, path string) *pb.File {
	content, err := os.ReadFile(path)
	check(err)
	return &pb.File{Name: name, Content: content}
}

// check exits on an error. Messages may change, so a program should branch on the reason.
func check(err error) {
	if err == nil {
		return
	}
	failure := status.Convert(err)
	for _, detail := range failure.Details() {
		if info, ok := detail.(*errdetails.ErrorInfo); ok && info.Domain == "graphwright" {
			log.Fatalf("%s: %s", info.Reason, failure.Message())
		}
	}
	log.Fatal(err)
}
