from headway.runtime.core.signatures import bare_signature as bare_signature
