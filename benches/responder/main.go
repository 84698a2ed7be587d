// An auth-callout responder as one writes it with the Go libraries: it admits known tokens to one account.
package main

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"flag"
	"log"
	"os"
	"strings"

	"github.com/nats-io/jwt/v2"
	"github.com/nats-io/nats.go"
	"github.com/nats-io/nkeys"
	"golang.org/x/crypto/nacl/box"
)

func main() {
	url := flag.String("url", "", "the server")
	sealed := flag.Bool("xkey", false, "requests are sealed")
	cache := flag.Bool("cache", false, "derive each key once")
	flag.Parse()

	issuer, tenant := must(nkeys.FromSeed(read("callout.nk"))), must(nkeys.FromSeed(read("tenant.nk")))
	curve := must(nkeys.FromCurveSeed(read("callout.xk")))
	if *cache {
		issuer, tenant, curve = cacheSigner(issuer), cacheSigner(tenant), cacheCurve(curve)
	}
	logins := map[[32]byte]bool{}
	for _, token := range strings.Fields(string(read("tokens"))) {
		logins[sha256.Sum256([]byte(token))] = true
	}

	connection := must(nats.Connect(*url, nats.UserCredentials("callout.creds")))
	must(connection.Subscribe("$SYS.REQ.USER.AUTH", func(message *nats.Msg) {
		body, server := message.Data, message.Header.Get("Nats-Server-Xkey")
		if *sealed {
			body = must(curve.Open(body, server))
		}
		request := must(jwt.DecodeAuthorizationRequestClaims(string(body)))
		response := jwt.NewAuthorizationResponseClaims(request.UserNkey)
		response.Audience = request.Server.ID
		if logins[sha256.Sum256([]byte(request.ConnectOptions.Token))] {
			response.Jwt = must(jwt.NewUserClaims(request.UserNkey).Encode(tenant))
		} else {
			response.Error = "unknown token"
		}
		answer := []byte(must(response.Encode(issuer)))
		if *sealed {
			answer = must(curve.Seal(answer, server))
		}
		must(0, message.Respond(answer))
	}))
	must(0, connection.Flush())
	log.Print("answering")
	select {}
}

// nkeys derives the key pair from its seed for every signature, and again to name the issuer.
type signer struct {
	nkeys.KeyPair
	public  string
	private ed25519.PrivateKey
}

func cacheSigner(pair nkeys.KeyPair) nkeys.KeyPair {
	return &signer{pair, must(pair.PublicKey()), ed25519.NewKeyFromSeed(rawSeed(pair))}
}

func (s *signer) PublicKey() (string, error)       { return s.public, nil }
func (s *signer) Sign(text []byte) ([]byte, error) { return ed25519.Sign(s.private, text), nil }

// nkeys derives the shared key for every message. One goroutine uses the map.
type sealer struct {
	nkeys.KeyPair
	shared map[string]*[32]byte
}

func cacheCurve(pair nkeys.KeyPair) nkeys.KeyPair { return &sealer{pair, map[string]*[32]byte{}} }

func (s *sealer) key(server string) *[32]byte {
	if s.shared[server] == nil {
		s.shared[server] = new([32]byte)
		public := must(nkeys.Decode(nkeys.PrefixByteCurve, []byte(server)))
		box.Precompute(s.shared[server], (*[32]byte)(public), (*[32]byte)(rawSeed(s.KeyPair)))
	}
	return s.shared[server]
}

func (s *sealer) Open(sealed []byte, server string) ([]byte, error) {
	if text, ok := box.OpenAfterPrecomputation(nil, sealed[28:], (*[24]byte)(sealed[4:28]), s.key(server)); ok {
		return text, nil
	}
	return nil, errors.New("the request is sealed for another key")
}

func (s *sealer) Seal(text []byte, server string) ([]byte, error) {
	var nonce [24]byte
	must(rand.Read(nonce[:]))
	return box.SealAfterPrecomputation(append([]byte("xkv1"), nonce[:]...), text, &nonce, s.key(server)), nil
}

func rawSeed(pair nkeys.KeyPair) []byte {
	_, raw, err := nkeys.DecodeSeed(must(pair.Seed()))
	return must(raw, err)
}

func read(name string) []byte { return must(os.ReadFile(name)) }

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
